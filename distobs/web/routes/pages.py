"""Where `ask_host` was."""  # SHIM

from distobs.web.routes.script_pages import ask_host as ask_host
