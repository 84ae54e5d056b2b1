"""From a process that a launcher started to a connected rank: devices, rendezvous, signals and the watchdog."""
