"""The agent, which serves all the launches of one user and login, and how a command line is interpreted."""
