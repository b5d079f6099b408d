registry:
  remote_agents:
    - id: flake-hunter
      description: Runs a command many times to see whether it is flaky. Give it a count and the command, such as "20 make test".
      address: 127.0.0.1:50052
