"""`onepass bench`: cases, peers, timing and reports. Private; the command line is the interface."""
