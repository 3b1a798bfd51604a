package redis

import (
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/kv/ops"
)

func TestAWriteWhoseReplyFindsNoMemoryHasAnUnknownOutcome(t *testing.T) {
	c := &conn{Server: new(Server)}
	c.Admission = admission.New(budgetBytes, budgetBytes)
	c.Admission.Memory.Add(budgetBytes + 1)
	for kind, want := range map[ops.Kind]string{ops.Get: "ERR not executed", ops.Put: "ERR outcome unknown"} {
		st := step{txn: ops.Txn{Ops: []ops.Op{{Kind: kind}}}}
		err := c.holdValues(&st, &ops.Outcome{Results: []ops.Result{{Value: make([]byte, 1<<20)}}})
		if err == nil || !strings.HasPrefix(errorText(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
