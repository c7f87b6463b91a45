"""How Beam encodes an episode."""

import pickle

import apache_beam as beam

from beam_envlog._model._episode import Episode, place_of


class EpisodeCoder(beam.coders.Coder):
    def encode(self, value: Episode) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Episode:
        episode: Episode = pickle.loads(encoded)
        return episode

    def estimate_size(self, value: Episode) -> int:
        """Beam measures samples even inside a fused stage, which must neither encode nor decode them."""
        block, _ = place_of(value)
        size = block.nbytes * value.num_steps // block.num_rows if block.is_loaded else 64 * value.num_steps
        return min(200 + size, 1 << 30)  # Beam keeps it in 32 bits

    def to_type_hint(self) -> type[Episode]:
        return Episode


beam.coders.registry.register_coder(Episode, EpisodeCoder)
