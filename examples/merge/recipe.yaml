# Makes one training set of three people's datasets:
#   beam-envlog convert --recipe examples/merge/recipe.yaml -o merged
sources:
  - raw/alice
  - path: raw/bob  # His joints are in another order, which their names put right.
    steps:
      - where: number not in [3, 7]
      - rename: observation/images/top=observation/images/front
  - path: raw/carol  # She recorded at 15 fps, with a wider front camera and one on the wrist.
    steps:
      - set: observation/images/front=observation.images.front[:, :, 8:72]
steps:
  - label: labels.csv
  - fill: observation/images/wrist
  - resample: 15
  - trim: norm(diff(action)) > 0.001
    trim-margin: 1
  # Actions become relative to the state, except for the gripper.
  - set: action=concat(action[:, :5] - observation.state[:, :5], action[:, 5:])
  - set: observation/state=pad(observation.state, 32)
format: lerobot
video: h264  # It gives all sources one codec. Frames of at least 64 by 64 can have av1.
