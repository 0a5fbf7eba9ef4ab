# kubectl apply -k deploy/kubernetes
# These manifests have never run on a cluster. docs/deploy.md says what they need, and what is tested.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# autoscaler.yaml names it too, in the address of the metrics.
namespace: inferfleet
resources:
  - fleet.yaml
  - nats.yaml
  - redis.yaml
  - scheduler.yaml
  - gateway.yaml
  - worker.yaml
  - autoscaler.yaml
images:
  # Build the Dockerfile, push the image, and give its name and tag here.
  - name: inferfleet
    newName: inferfleet
    newTag: 0.1.0
