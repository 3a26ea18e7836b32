"""Running a policy: in environments, and on the observations and steps that users bring."""
