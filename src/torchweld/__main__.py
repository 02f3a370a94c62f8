from torchweld._cli.main import app

app(prog_name="torchweld")
