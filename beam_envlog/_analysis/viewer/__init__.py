"""The report: one page to look at statistics and episodes. Private."""
