package shard

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/msgpack"
)

// ErrRejected is part of every error by which [Logic] refuses a command or a query.
var ErrRejected = errors.New("rejected")

// A Rejection is an application's reason to refuse a command or a query. Declare
// each as a constant. [errors.Is] finds it in the caller's error on any host, even
// if Apply wrapped it. Its text is replicated state, so it must be deterministic.
type Rejection string //nolint:errname // it is declared as a constant, which carries the Err

// ErrUndecodable refuses bytes that are not a command or a query of the shard's [Kind],
// and every request through a handle that is bound to another kind.
const ErrUndecodable = Rejection("the request does not fit the shard's types")

// Error returns the reason.
func (r Rejection) Error() string { return string(r) }

// Unwrap returns [ErrRejected].
func (r Rejection) Unwrap() error { return ErrRejected }

// A typed reply is one of these bytes, and then MessagePack.
const (
	replyValue       = 0 // the value
	replyRejection   = 1 // [the Rejection or "", the error's whole text]
	replyUnencodable = 2 // nothing
)

// smallValueBytes is the room with which an encoding starts.
const smallValueBytes = 64

func encodeValue(v any) []byte {
	reply, err := msgpack.Append(append(make([]byte, 0, smallValueBytes), replyValue), v)
	if err != nil {
		return []byte{replyUnencodable}
	}
	return reply
}

func encodeRejection(cause error) []byte {
	reason, _ := errors.AsType[Rejection](cause)
	reply, _ := msgpack.Append([]byte{replyRejection}, &[]string{string(reason), cause.Error()}) // strings always encode
	return reply
}

func decodeReply[T any](reply []byte) (T, error) {
	var value, zero T
	var texts [2]string
	err := errors.New("the shard is of another kind")
	switch {
	case len(reply) == 0:
	case reply[0] == replyValue:
		if err = msgpack.Decode(reply[1:], &value); err == nil {
			return value, nil
		}
	case reply[0] == replyRejection:
		if err = msgpack.Decode(reply[1:], &texts); err == nil {
			return zero, &rejectedError{Rejection(texts[0]), texts[1]}
		}
	case reply[0] == replyUnencodable:
		err = errors.New("the shard could not encode it")
	}
	return zero, fmt.Errorf("the reply is not a %T: %w", zero, err)
}

// A rejectedError is an application's error after its trip through the log.
type rejectedError struct {
	reason Rejection
	text   string
}

func (e *rejectedError) Error() string { return e.text }

func (e *rejectedError) Unwrap() error {
	if e.reason == "" {
		return ErrRejected
	}
	return e.reason
}
