import pytest

from stackreel.config.settings import Target
from stackreel.daemon import naming
from stackreel.daemon.procfs import Description, Stat, cgroup_in

ID = "4f1c9a7be203" + "0" * 52


@pytest.mark.parametrize(
    ("arguments", "program"),
    [
        (["python3", "/srv/app/batch.py", "SECRET"], "batch.py"),
        (["/opt/my app/bin/python3.13t", "-u", "-X", "SECRET", "-WSECRET", "my job.py"], "my job.py"),
        (["python3.15-pie", "job.py"], "job.py"),
        (["python", "-m", "uvicorn", "SECRET"], "uvicorn"),
        (["python", "-umshop.worker", "SECRET"], "shop.worker"),
        (["python", "-uc", "SECRET", "SECRET"], "python"),
        (["python", "-cSECRET"], "python"),
        (["python", "-", "SECRET"], "python"),
        (["python", "--", "job.py", "SECRET"], "job.py"),
        (["python", "--check-hash-based-pycs", "never", "app/__main__.py"], "app"),
        (["python", "-X"], "python"),
        (["uwsgi", "--http", "SECRET"], "uwsgi"),
        (["gunicorn: worker [SECRET]"], "gunicorn"),
        (["[celeryd: amqp://a:SECRET@b/SECRET]", "", ""], "celeryd"),
        (["python job.py --key a/SECRET"], "python"),
        ([""], ""),
    ],
)
def test_only_the_programs_name_is_taken(arguments, program):
    assert naming.program_name(arguments) == program


@pytest.mark.parametrize(
    ("cgroup", "service"),
    [
        ("/system.slice/shop.service", "shop"),
        ("/system.slice/shop.service/workers", "shop"),
        ("/system.slice/system-feed.slice/feed@eu\\x2dwest.service", "feed@eu-west"),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/sync.service", "sync"),
        (f"/system.slice/docker-{ID}.scope", ID[:12]),
        (f"/docker/{ID}", ID[:12]),
        (f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{ID}.scope", ID[:12]),
        (f"/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:{ID}", ID[:12]),
        ("/lxc.payload.build", "build"),
        ("/user.slice/user-1000.slice/session-3.scope", ""),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/vte-spawn-1.scope", ""),
        ("/system.slice/cron.service", ""),
        ("/system.slice/supervisor.service", ""),
        ("/", ""),
    ],
)
def test_a_cgroup_names_a_service_only_if_it_says_what_runs_there(cgroup, service):
    assert naming.service_of_cgroup(cgroup) == service


def test_the_hierarchy_that_is_in_use_gives_the_cgroup():
    assert cgroup_in("1:name=systemd:/docker/a\n0::/system.slice/containerd.service\n") == "/docker/a"
    assert cgroup_in("1:name=systemd:/\n0::/system.slice/shop.service\n") == "/system.slice/shop.service"
    assert cgroup_in("1:cpu:/other\n0::/\n") == "/"


@pytest.mark.parametrize(
    ("conditions", "matched"),
    [
        ({"command": "*gunicorn*shop*"}, True),
        ({"command": "gunicorn"}, False),
        ({"unit": "shop"}, True),
        ({"unit": "sh*.service"}, True),
        ({"unit": "sho"}, False),
        ({"cgroup": "system.slice/"}, True),
        ({"cgroup": "/system.slice/shop.service"}, True),
        ({"cgroup": "/system"}, False),
        ({"user": "root"}, False),
        ({"user": "33", "pid": 7}, True),
        ({"user": 33, "pid": 8}, False),
        ({"parent": 1}, True),
    ],
)
def test_a_target_needs_all_of_its_conditions(conditions, matched):
    stat = Stat(7, 1, 0, False, (b"", b"", b""), b"")
    description = Description(["python", "/bin/gunicorn", "shop:app"], "/system.slice/shop.service", 33)
    assert naming.matches(naming.with_user_id(Target(**conditions)), stat, description) == matched
