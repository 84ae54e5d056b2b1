"""Running on a cluster: launchers, devices, rendezvous, signals and hang detection."""
