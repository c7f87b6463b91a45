"""Statistics of episodes: one pass, mergeable, in bounded memory. Private."""
