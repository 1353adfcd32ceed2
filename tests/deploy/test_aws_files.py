"""Validation of cluster.yaml against Ray's schema and botocore's models, and of aws-stack.yaml with moto."""

import json

import boto3
import botocore.session
import pytest
import yaml
from botocore.validate import ParamValidator
from moto import mock_aws
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.cli import REPOSITORY_ROOT


def load_yaml(name):
    return yaml.safe_load((REPOSITORY_ROOT / "deploy" / name).read_text())


@pytest.fixture
def aws(monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", load_yaml("cluster.yaml")["provider"]["region"])
    with mock_aws():
        yield


@pytest.mark.parametrize("name", ["cluster.yaml", "lab.yaml"])
def test_cluster_file_passes_ray_validation_and_gets_no_default_commands(name):
    validate_config(config := prepare_config(load_yaml(name)))
    commands = [line for key, lines in config.items() if key.endswith("_commands") for line in lines]
    assert commands
    assert all("qfleet-src/deploy/node.sh " in line for line in commands)
    assert all((REPOSITORY_ROOT / path).exists() for path in config["file_mounts"].values())
    assert config["auth_mode"] == "token"


def find_validation_errors(node):
    """Return the errors in a node config. botocore validates names and types, so enums are checked here."""
    shape = (
        botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    )
    errors = [ParamValidator().validate(node | {"MinCount": 1, "MaxCount": 1}, shape).generate_report()]

    def check_enums(value, shape):
        if isinstance(value, dict):
            for name in value.keys() & shape.members.keys():
                check_enums(value[name], shape.members[name])
        elif isinstance(value, list):
            for item in value:
                check_enums(item, shape.member)
        elif isinstance(value, str) and shape.enum and value not in shape.enum:
            errors.append(value)

    check_enums(node, shape)
    return list(filter(None, errors))


def test_node_configs_pass_ec2_validation_and_override_ray_defaults():
    config = load_yaml("cluster.yaml")
    nodes = {name: node_type["node_config"] for name, node_type in config["available_node_types"].items()}
    assert [find_validation_errors(node) for node in nodes.values()] == [[], [], []]
    assert len(find_validation_errors(nodes["head"] | {"InstanceType": "m6i.huge", "KeyNam": "x"})) == 2
    assert all(
        {"ImageId", "SecurityGroupIds", "IamInstanceProfile"} <= node.keys() for node in nodes.values()
    )
    assert [name for name, node in nodes.items() if "InstanceMarketOptions" in node] == ["actors"]
    assert config["provider"] == {"type": "aws", "region": "us-east-1", "cache_stopped_nodes": False}


def test_stack_opens_only_ssh_and_creates_instance_profiles(aws):
    stacks, template = boto3.client("cloudformation"), json.dumps(load_yaml("aws-stack.yaml"))
    parameters = [{"ParameterKey": "SshFrom", "ParameterValue": "203.0.113.7/32"}]
    stacks.create_stack(StackName="qfleet", TemplateBody=template, Parameters=parameters)
    outputs = {
        output["OutputKey"]: output["OutputValue"]
        for output in stacks.describe_stacks()["Stacks"][0]["Outputs"]
    }
    (group,) = boto3.client("ec2").describe_security_groups(GroupIds=[outputs["SecurityGroup"]])[
        "SecurityGroups"
    ]
    ingress_rules = [
        (rule["FromPort"], ip_range["CidrIp"])
        for rule in group["IpPermissions"]
        for ip_range in rule["IpRanges"]
    ]
    assert ingress_rules == [(22, "203.0.113.7/32")]
    boto3.client("s3").head_bucket(Bucket=outputs["Bucket"])
    profile_names = {
        resource["Properties"]["InstanceProfileName"]
        for resource in load_yaml("aws-stack.yaml")["Resources"].values()
        if resource["Type"].endswith("InstanceProfile")
    }
    node_types = load_yaml("cluster.yaml")["available_node_types"].values()
    assert profile_names == {
        node_type["node_config"]["IamInstanceProfile"]["Name"] for node_type in node_types
    }
