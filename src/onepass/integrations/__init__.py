"""Other libraries' interfaces, served by onepass. Import the one that you need by its name."""
