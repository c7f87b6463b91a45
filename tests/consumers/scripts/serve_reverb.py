"""Starts a Reverb server and has an example fill it: ANSWER EXAMPLE LOG. Answers with the table's size and an item."""

import pickle
import subprocess
import sys
from pathlib import Path

import reverb

selectors = reverb.selectors.Fifo(), reverb.selectors.Fifo()
server = reverb.Server([reverb.Table("sequences", *selectors, 100_000, reverb.rate_limiters.MinSize(1))])
address = f"127.0.0.1:{server.port}"
subprocess.run([sys.executable, sys.argv[2], sys.argv[3], address, "sequences"], check=True)
client = reverb.Client(address)
item = [column.tolist() for column in next(client.sample("sequences", emit_timesteps=False)).data]
Path(sys.argv[1]).write_bytes(pickle.dumps((client.server_info()["sequences"].current_size, item)))
