# Moves Paceline to a GPU, as a second -f after compose.yaml.
services:
  paceline:
    build: {dockerfile: Dockerfile.cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
