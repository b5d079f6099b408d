registry:
  remote_agents:
    - id: review
      description: Reviews a GitHub pull request, given as OWNER/REPO#NUMBER.
      address: 127.0.0.1:50051
