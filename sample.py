from diffusion.experiments import cli

if __name__ == "__main__":
    cli.sample()
