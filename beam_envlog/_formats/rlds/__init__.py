"""RLDS datasets as TFDS stores them: TFRecord files of tf.train.Example messages. Private."""
