# The bundled compiler, which is the default. Its libraries run on glibc 2.17 and newer.
{}
