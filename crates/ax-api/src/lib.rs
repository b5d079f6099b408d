//! Protocol types, manifests and ax.yaml.
