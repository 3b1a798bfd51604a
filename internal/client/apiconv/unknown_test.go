package apiconv

import (
	"errors"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// It follows the schema, so it fails if a message is added that CheckCall leaves out.
func TestAnUnknownFieldIsFoundAtAnyDepthOfACall(t *testing.T) {
	call, places := new(pb.Call), 0
	var visit func(m protoreflect.Message)
	visit = func(m protoreflect.Message) {
		if err := CheckCall(call); err != nil {
			t.Errorf("a sound %s: %v", m.Descriptor().Name(), err)
		}
		m.SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
		if places++; !errors.Is(CheckCall(call), ops.ErrInvalid) || !errors.Is(checkRequest(call), ops.ErrInvalid) {
			t.Errorf("an unknown field of %s passed", m.Descriptor().Name())
		}
		m.SetUnknown(nil)
		for i, fields := 0, m.Descriptor().Fields(); i < fields.Len(); i++ {
			if field := fields.Get(i); field.Message() != nil && field.IsList() {
				visit(m.Mutable(field).List().AppendMutable().Message())
			} else if field.Message() != nil {
				visit(m.Mutable(field).Message())
			}
		}
	}
	if visit(call.ProtoReflect()); places < 7 {
		t.Errorf("only %d messages were tried", places)
	}
}
