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


DESCRIPTOR = _POOL.FindFileByName("ax/v1/ax.proto")
AgentMessage = _class_of(_POOL.FindMessageTypeByName("ax.AgentMessage"))
globals().update({name: _class_of(message) for name, message in DESCRIPTOR.message_types_by_name.items()})
