"""The messages of `ax.v1`, and the frame of `ax.AgentService`.

They live in a descriptor pool of their own, so a program may load its own copy of any AX proto beside them.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString((files("ax") / "_proto.binpb").read_bytes()).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


def _class_of(descriptor):
    made = message_factory.GetMessageClass(descriptor)
    for nested in descriptor.nested_types:
        setattr(made, nested.name, _class_of(nested))
    return made


_SERVICES = [_POOL.FindServiceByName(name) for name in ("ax.v1.Ax", "ax.v1.Sandboxes")]
METHODS = {method.name: method for service in _SERVICES for method in service.methods}
AgentMessage = _class_of(_POOL.FindMessageTypeByName("ax.AgentMessage"))
for _service in _SERVICES:
    globals().update({name: _class_of(message) for name, message in _service.file.message_types_by_name.items()})
