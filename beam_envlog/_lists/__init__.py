"""Lists of ids and labels, as people and spreadsheets save them."""
