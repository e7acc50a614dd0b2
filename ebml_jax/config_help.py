"""`python -m ebml_jax.config_help` prints the manual's page of config keys."""

from ebml_jax.cli.keys import page

if __name__ == "__main__":
    print(page(), end="")
