"""The parallel core: TP, PP, CP, EP and ZeRO, for any model that is a list of units. It knows nothing of GPT."""
