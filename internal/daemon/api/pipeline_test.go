package api

import (
	"testing"

	"github.com/rafthost/raft-host/internal/daemon/admission"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func TestAWriteWhoseReplyFindsNoMemoryHasAnUnknownOutcome(t *testing.T) {
	p := &pipeline{client: admission.New(budgetBytes, budgetBytes).NewClient()}
	p.client.Memory.Add(budgetBytes)
	for _, wrote := range []bool{false, true} {
		reply := p.hold(&pb.Reply{Tag: 7}, 1<<20, 0, wrote).reply
		if e := reply.GetError(); reply.GetTag() != 7 || e == nil || e.GetOutcomeUnknown() != wrote {
			t.Errorf("a call that wrote (%v) got %v", wrote, reply)
		}
	}
}
