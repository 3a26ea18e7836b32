"""keras-rl's API over kerasrl's agents. In a script's imports, replace `rl` with `kerasrl.compat`.

docs/migration.md lists the differences.
"""
