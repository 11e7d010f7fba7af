from advgen.cli import app

app(prog_name="advgen")
