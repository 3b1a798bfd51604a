package apiconv

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// A field that this host does not know may be a newer client's condition on a
// write, or its bound on a read. Dropping it would do something else than was
// asked, so such a request is refused, in binary as it is in JSON.

// checkRequest refuses a decoded request that has an unknown field. A pipeline
// checks each of its calls itself, so that one does not end the stream for all.
func checkRequest(req proto.Message) error {
	m := req.ProtoReflect()
	if _, pipelined := req.(*pb.PipelineRequest); pipelined || m.Descriptor().ParentFile().Package() != "rafthost.v1" {
		return nil
	}
	return checkFields(m)
}

// checkFields looks at a message and at all that are nested in it.
func checkFields(m protoreflect.Message) (err error) {
	if err := CheckOwnFields(m); err != nil {
		return err
	}
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil || field.IsMap():
		case field.IsList():
			for i, list := 0, value.List(); i < list.Len() && err == nil; i++ {
				err = checkFields(list.Get(i).Message())
			}
		default:
			err = checkFields(value.Message())
		}
		return err == nil
	})
	return err
}

// CheckOwnFields looks at a message, but not at those nested in it.
func CheckOwnFields(m protoreflect.Message) error {
	unknown := m.GetUnknown()
	if len(unknown) == 0 {
		return nil
	}
	number, _, _ := protowire.ConsumeTag(unknown)
	return fmt.Errorf("%w: this host knows no field %d of %s; the client may be newer than the host", ops.ErrInvalid, number, m.Descriptor().FullName())
}

// CheckCall is checkFields, but spares a sound transaction the cost of reflection.
func CheckCall(call *pb.Call) error {
	txn := call.GetTxn()
	if txn == nil || hasUnknown(call) || hasUnknown(txn) || txn.GetId() != nil && hasUnknown(txn.GetId()) ||
		slices.ContainsFunc(txn.GetOps(), hasUnknown) || slices.ContainsFunc(txn.GetGuards(), hasUnknown) {
		return checkFields(call.ProtoReflect())
	}
	return nil
}

func hasUnknown[M proto.Message](m M) bool { return len(m.ProtoReflect().GetUnknown()) > 0 }
