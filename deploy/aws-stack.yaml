# The AWS resources that cluster.yaml requires, created once per account. docs/cluster.md has the command.
AWSTemplateFormatVersion: "2010-09-09"
Description: A bucket, a security group and two least-privilege roles for qfleet
Parameters:
  SshFrom:
    Type: String
    Description: The CIDR range that may connect over ssh, such as 203.0.113.7/32
    AllowedPattern: ^(\d{1,3}\.){3}\d{1,3}/([89]|[12]\d|3[0-2])$
Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}
      LifecycleConfiguration:
        Rules: [{Status: Enabled, Prefix: "", AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}]
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: qfleet nodes
      SecurityGroupIngress: [{IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}]
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Nodes, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Nodes, GroupId]}
      IpProtocol: "-1"
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}]
      Policies:
        - PolicyName: scale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: [ec2:Describe*, ec2:RunInstances], Resource: "*"}
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringLike: {aws:ResourceTag/ray-cluster-name: qfleet*}}
              - {Effect: Allow, Action: iam:PassRole, Resource: {Fn::GetAtt: [WorkerRole, Arn]}}
              - {Effect: Allow, Action: ssm:GetParameters, Resource: "arn:aws:ssm:*::parameter/aws/service/*"}
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
  Results:
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: results
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::GetAtt: [Bucket, Arn]}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "${Bucket.Arn}/*"}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: qfleet-head, Roles: [{Ref: HeadRole}]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: qfleet-worker, Roles: [{Ref: WorkerRole}]}
Outputs:
  SecurityGroup: {Value: {Fn::GetAtt: [Nodes, GroupId]}}
  Bucket: {Value: {Ref: Bucket}}
