"""Any format, through a function of the user's from a path to an episode. Private."""
