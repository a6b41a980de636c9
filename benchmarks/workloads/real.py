"""Real libraries at work, as targets that nothing was tuned to: `python real.py NAME`.

Each prints `ready PID`, the process to profile, then runs until its process group is killed.

django   one gunicorn worker with 8 threads: ORM queries and templates, 40 requests a second
asyncio  Starlette under uvicorn: JSON after a simulated database wait, 300 requests a second
tests    NumPy's own test suite under pytest
numpy    sorting, FFTs and matrix products, much of it without the GIL
"""

import asyncio
import http.client
import os
import socket
import sys
import tempfile
import threading
import time

ROWS = [{"id": n, "name": f"item {n}", "tags": ["a", "b"], "price": n / 7} for n in range(60)]


def ready():
    print("ready", os.getpid(), flush=True)


def listen_and_load(clients, rate):
    """A listening socket, and an orphan that sends requests to it. A child would be recorded too."""
    listener = socket.create_server(("127.0.0.1", 0))

    def client():
        connection = http.client.HTTPConnection(*listener.getsockname())
        due = time.monotonic()
        for _ in range(10**6):
            connection.request("GET", "/")
            response = connection.getresponse()
            assert response.status == 200 and response.read()
            due = max(due + clients / rate, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))

    if not os.fork():
        if os.fork():
            os._exit(0)
        for _ in range(clients):
            threading.Thread(target=client).start()
            time.sleep(1 / rate)
        sys.exit()
    os.wait()
    return listener


def django():
    import django
    from django.conf import settings
    from gunicorn.app.base import BaseApplication

    listener = listen_and_load(4, 40)
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=__name__,
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
        MIDDLEWARE=[
            "django.middleware.security.SecurityMiddleware",
            "django.middleware.common.CommonMiddleware",
        ],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}},
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    )
    django.setup()
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.core.wsgi import get_wsgi_application
    from django.db import connection
    from django.http import HttpResponse
    from django.template import Context, Template
    from django.urls import path

    call_command("migrate", verbosity=0)
    User.objects.bulk_create(User(username=row["name"]) for row in ROWS)
    connection.close()
    page = Template("{% for u in users %}<li>{{ u.username|title }} {{ u.date_joined|date }}{% endfor %}")

    def users(request):
        found = User.objects.filter(is_active=True).order_by("username")[:25]
        return HttpResponse(page.render(Context({"users": found})))

    globals()["urlpatterns"] = [path("", users)]

    class Server(BaseApplication):
        def load_config(self):
            options = {"bind": f"fd://{listener.fileno()}", "threads": 8, "loglevel": "error"}
            for key, value in (options | {"post_worker_init": lambda worker: ready()}).items():
                self.cfg.set(key, value)

        def load(self):
            return get_wsgi_application()

    Server().run()


def starlette():
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    listener = listen_and_load(10, 300)

    async def items(request):
        await asyncio.sleep(0.01)
        return JSONResponse(sorted(ROWS, key=lambda row: -row["price"]))

    ready()
    uvicorn.Server(uvicorn.Config(Starlette(routes=[Route("/", items)]), log_level="error")).run([listener])


def tests():
    import pytest

    class Announce:
        def pytest_collection_finish(self):
            ready()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    suites = ["numpy.ma", "numpy.polynomial", "numpy.lib"]
    pytest.main(["--pyargs", *suites, "-m", "not slow", "-s", "-p", "no:terminal"], plugins=[Announce()])


def numpy():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import numpy

    random = numpy.random.default_rng(1)
    ready()
    while True:
        matrix = random.random((200, 200))
        numpy.linalg.solve(matrix @ matrix.T, matrix)
        numpy.percentile(numpy.abs(numpy.fft.rfft2(matrix)), [5, 50, 95], axis=0)
        numpy.histogram(numpy.sort(matrix, axis=None), bins=50)


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp(dir=os.environ.get("WORKLOAD_FOLDER")))
    {"django": django, "asyncio": starlette, "tests": tests, "numpy": numpy}[sys.argv[1]]()
