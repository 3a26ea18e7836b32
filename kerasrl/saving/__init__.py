"""An agent's files: checkpoints with all of training's state, and exports of the policy alone."""
