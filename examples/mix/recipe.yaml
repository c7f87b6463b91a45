sources:
  - path: raw/aloha
    source-fps: 50
    steps:
      - set: ["action=pad(action, 34)", "observation/state=pad(observation.qpos, 23)"]
  - path: raw/lift.hdf5
    steps:
      - rotation: 6d
      - set: action=concat([0] * 14, action, [0] * 10)
      - set: observation/state=concat([0] * 14, observation.robot0_eef_pos, observation.robot0_eef_quat)
  - path: raw/hand.zarr.zip
    source-fps: 10
    source-groups: place=0:3 absolute, hand=3:7 absolute quat_wxyz, grip=7:8 absolute
    steps:
      - rotation: 6d
      - set: ["action=concat([0] * 24, action)", "observation/state=concat([0] * 14, state[:, :9])"]
steps:
  - resample: 10
  - select: observation/state,action
  - set: task='move the block'
format: lerobot
