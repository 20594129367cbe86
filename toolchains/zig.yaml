description: The bundled compiler, which is the default
