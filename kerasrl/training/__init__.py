"""The loops around an agent: acting, collecting, updating, evaluating, logging and callbacks."""
