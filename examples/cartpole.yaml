# beam-envlog convert --recipe examples/cartpole.yaml -o out
sources:
  - cartpole
steps:
  - where: num_steps > 10
  - transitions: 3
    gamma: 0.99
split: train=0.9,val=0.1
