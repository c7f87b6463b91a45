"""The registry of formats, what each must offer, and a folder for each."""
