"""The examples' Pod templates on a real kubelet, at the restricted level.

Their controllers do not run. Each test stands in for one: it adds the labels, variables and Services that the
controller would add. Only the images and the number of GPUs are changed.
"""

import copy

import pytest
import yaml

from support.jobs import until
from support.servers import ray
from support.servers.cluster import ROOT, pod_templates
from support.servers.pods import Steering

pytestmark = pytest.mark.slow
VERDICT = "CRITICAL  Rank 1 raised KeyError: 'labels'"
JOBSET = "jobset.sigs.k8s.io/"
# As the Kubeflow SDK's: a shell writes the user's function to a file, and starts that. It replaces the runtime's.
SDK_COMMAND = [
    "bash",
    "-c",
    "\nread -r -d '' SCRIPT << EOM\n\nimport sys; sys.path.append('/srv/app')\nfrom train import train\ntrain()\n\nEOM\n"
    'printf "%s" "$SCRIPT" > "notebook.py"\ntorchrun "notebook.py"',
]


def example(name, image="trainer"):
    text = (ROOT / "examples" / f"{name}.yaml").read_text()
    text = text.replace("your-training-image", f"localhost/{image}:test").replace(
        "--nproc-per-node=gpu", "--nproc-per-node=1"
    )
    return list(yaml.safe_load_all(text.replace("your-registry/distobs:0.2", "localhost/distobs:test")))


def team(node, volume):
    """A namespace with the examples' claim."""
    namespace = node.namespace()
    node.provide(namespace, "distobs", volume)
    node.create(namespace, *example("claim"))
    return namespace


def pod_of(template, name, steering=None, labels=(), variables=(), **container):
    pod = copy.deepcopy(template) | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] = {"name": name, "labels": pod.get("metadata", {}).get("labels", {}) | {"pod": name} | dict(labels)}
    pod["spec"] |= {"restartPolicy": "Never", "hostname": name}
    own = pod["spec"]["containers"][0]
    own["env"] = own.get("env", []) + [{"name": name, "value": str(value)} for name, value in dict(variables).items()]
    own["env"] += [steering.variable] if steering else []
    own |= container
    return pod


def headless(name, selector):
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def start_as_jobset(node, namespace, job_template, steering, attempt=0, variables=(), **container):
    """The Job is real, and so is its controller."""
    labels = {f"{JOBSET}jobset-name": "train", f"{JOBSET}restart-attempt": str(attempt)}
    pod = pod_of(job_template["spec"]["template"], "node", steering, labels, variables, **container)
    del pod["spec"]["hostname"]
    template = {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"] | {"subdomain": "train"}}
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0} | job_template["spec"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train-node-0"}}
    services = [] if attempt else [headless("train", {f"{JOBSET}jobset-name": "train"})]
    node.create(namespace, job | {"spec": spec | {"template": template}}, *services)
    return node.running(namespace, 2)


def assert_fails_with_the_verdict(pods, steering, volume):
    steering.trained(2)
    steering.go_on("raise1")
    for status, message in (pod.wait() for pod in pods):
        assert status and message.startswith("distobs: run train failed") and VERDICT in message, message
    assert list(volume.glob(f"{pods[0].namespace}/train/incident-*.zip"))


def test_a_jobsets_restart_is_its_next_attempt_and_a_namesake_on_the_same_volume_is_another_run(node, volume):
    (jobset,) = example("jobset")
    template = jobset["spec"]["replicatedJobs"][0]["template"]
    namespace, steering = team(node, volume), Steering(volume)
    pods = start_as_jobset(node, namespace, template, steering)
    assert_fails_with_the_verdict(pods, steering, volume)
    node.kubectl("delete", "job", "train-node-0", "-n", namespace)

    for place, hands, attempt, ranks in (
        (namespace, steering, 3, "(2 ranks, 3 restarts)"),  # as if two attempts had failed before any rank started
        (team(node, volume), Steering(volume, "other"), 0, "(2 ranks)"),
    ):
        pods = start_as_jobset(node, place, template, hands, attempt)
        hands.trained(2, attempt)
        hands.go_on(attempt=attempt)
        status, message = pods[0].wait()
        assert status == 0 and message.startswith("distobs: run train finished") and ranks in message, message


def test_a_trainjob_that_the_sdk_submits_is_watched(node, volume):
    runtime, _ = example("trainjob")
    template = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]
    namespace, steering = team(node, volume), Steering(volume)
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    template["spec"]["template"]["spec"]["containers"][0]["env"].append({"name": "PET_NODE_RANK", "valueFrom": index})
    variables = {
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": 1,
        "PET_MASTER_ADDR": "train-node-0-0.train",
        "PET_MASTER_PORT": 29500,
    }
    pods = start_as_jobset(node, namespace, template, steering, 0, variables, command=SDK_COMMAND, workingDir="/tmp")
    assert_fails_with_the_verdict(pods, steering, volume)


def start_as_pytorchjob(node, namespace, steering, **container):
    templates = pod_templates(example("pytorchjob"))
    for rank, name in enumerate(("train-master-0", "train-worker-0")):
        variables = {"MASTER_ADDR": "train-master-0", "MASTER_PORT": 23456, "WORLD_SIZE": 2, "RANK": rank}
        variables |= {"PET_MASTER_ADDR": "train-master-0", "PET_MASTER_PORT": 23456, "PET_NODE_RANK": rank}
        variables |= {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 1, "PYTHONUNBUFFERED": 1}
        labels = {"training.kubeflow.org/job-name": "train"}
        pod = pod_of(templates[rank], name, steering, labels, variables, **container)
        node.create(namespace, pod, headless(name, {"pod": name}))
    return node.running(namespace, 2)


@pytest.mark.parametrize(
    "container",
    [{}, {"command": ["python3", "train.py"]}, {"command": ["sh", "-c", "python3 train.py; exit $?"]}],
    ids=["torchrun", "python", "shell"],
)
def test_a_pytorchjob_ends_with_the_verdict_whatever_its_first_process_is(node, volume, container):
    steering = Steering(volume)
    assert_fails_with_the_verdict(
        start_as_pytorchjob(node, team(node, volume), steering, **container), steering, volume
    )


@pytest.mark.parametrize(
    ("container", "grace", "last_words"),
    [({}, 75, "distobs: run train "), ({"command": ["python3", "train.py"]}, 2, "distobs did not see the end")],
    ids=["torchrun", "python, which ignores SIGTERM"],
)
def test_a_hung_job_that_is_deleted_keeps_its_finding(node, volume, container, grace, last_words):
    steering = Steering(volume)
    pods = start_as_pytorchjob(node, team(node, volume), steering, **container)
    steering.trained(2)
    steering.go_on("hang1")
    until(lambda: "Rank 1 is asleep" in pods[0].log, "the finding")
    for pod in pods:
        pod.delete(grace)
    status, message = pods[0].wait()
    assert status and "WARNING  Rank 1" in message and last_words in message, message


def test_a_rayjob_has_the_verdict_in_its_log_and_on_the_claim(node, volume):
    (rayjob,) = example("rayjob", "ray")
    submitter, head, worker = pod_templates(rayjob)
    namespace, shell = team(node, volume), ["/bin/bash", "-c", "--"]
    start = "ray start --block --num-cpus=2"
    as_head = "--head --dashboard-host=0.0.0.0"
    variables = ray.SETTINGS | {"RAY_AUTH_TOKEN": "of-this-test", "RAY_OVERRIDE_RESOURCES": "{}"}
    node.create(namespace, headless("head", {"pod": "head"}))
    for at, (template, name, role) in enumerate([(head, "head", as_head), (worker, "worker", "--address=head:6379")]):
        node.create(namespace, pod_of(template, name, None, {}, variables, command=shell, args=[f"{start} {role}"]))
        started = node.running(namespace, at + 1)[at]
        until(lambda pod=started: "Ray runtime started" in pod.log, f"Ray's {name}")
    submit = ["ray", "job", "submit", "--address=http://head:8265", "--submission-id=train-abcde"]
    submit += ["--", *rayjob["spec"]["entrypoint"].split()]
    node.create(namespace, pod_of(submitter, "submitter", None, {}, variables, command=submit))
    pod = node.running(namespace, 3)[1]
    assert pod.wait()[0] == 1
    assert "Rank 1 raised KeyError: 'labels'" in pod.log
    assert list(volume.glob(f"{namespace}/train-abcde*/**/incident-*.zip"))
