from onepass.cli import app

app(prog_name="onepass")
