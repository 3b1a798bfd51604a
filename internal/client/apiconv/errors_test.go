package apiconv

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// A refusal that the store gains must be given its number in the API too.
func TestEveryRefusalCrossesTheAPI(t *testing.T) {
	for r := ops.ErrNotFound; r != 0; r++ {
		if strings.HasPrefix(r.Error(), "refusal ") {
			continue
		}
		sent := ErrorToProto(r)
		if got := FromConnect("host", ToConnect(sent)); !errors.Is(got, r) || int(sent.GetReason()) != int(r) {
			t.Errorf("%v went as %v and came back as %v", r, sent.GetReason(), got)
		}
	}
}

func TestAnUnknownOutcomeNeverInvitesAResend(t *testing.T) {
	for _, cause := range []error{context.DeadlineExceeded, shard.ErrBusy, shard.ErrClosed, errors.New("other")} {
		err := ToConnect(ErrorToProto(fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, cause)))
		if connect.CodeOf(err) != connect.CodeUnknown || !errors.Is(FromConnect("host", err), shard.ErrOutcomeUnknown) {
			t.Errorf("%v became %v", cause, err)
		}
		if got := FromConnect("host", ToConnect(ErrorToProto(cause))); errors.Is(got, shard.ErrOutcomeUnknown) {
			t.Errorf("%v alone became unknown", cause)
		}
	}
}
