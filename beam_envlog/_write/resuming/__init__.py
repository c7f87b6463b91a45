"""Going on from earlier work: a job that stopped, or a dataset that is appended to."""
