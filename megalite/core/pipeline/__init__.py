"""Pipeline parallelism. A schedule is a list of actions, program.py adds the messages, and one executor runs them."""
