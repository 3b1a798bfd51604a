package shard

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/internal/base/msgpack"
)

// ErrUnknownField refuses a command that sets a field which some replica's build of
// the [Kind] does not have. The text names the field. Clusters at level 1 do not check.
const ErrUnknownField = Rejection("not every replica knows a field of the command")

// A commandReader decodes the commands of one replica.
type commandReader struct {
	schema *msgpack.Schema
	link   *kinds.Link
}

// read returns a rejection that every replica arrives at, whatever its build, or else
// a fault that must stop this replica because it would differ from the others.
func (r commandReader) read(data []byte, command any) (rejection, fault error) {
	err := r.schema.DecodeCommand(data, command, r.link.InForce)
	if err == nil {
		return nil, nil
	}
	field, ok := errors.AsType[*msgpack.FieldError](err)
	switch {
	case !ok:
		// Results are replicated state, and the decoder's words may vary by build.
		return ErrUndecodable, nil
	case field.InForce:
		return nil, fmt.Errorf("%w, which the other replicas know and this build does not: upgrade this host", err)
	}
	return fmt.Errorf("%w: %.200s", ErrUnknownField, field.Path), nil
}
