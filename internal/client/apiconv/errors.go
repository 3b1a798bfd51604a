// Package apiconv converts between the store's Go types and the API's
// messages. Both directions stand side by side, so that they stay in step.
package apiconv

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectproto"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// Causes that only the API has.
var (
	ErrDenied      = errors.New("access denied")
	ErrUnavailable = errors.New("unavailable")
	ErrNoSuchShard = errors.New("no such shard")
)

// ErrInvalid refuses a request that makes no sense, to the store or to any other part of the API.
const ErrInvalid = ops.ErrInvalid

// Causes for which a client cannot talk to a host, however often it tries.
var (
	ErrNeedsTLS = errors.New("the host serves TLS: give --ca FILE or --tls, or set TLS in the client's Config")
	ErrLacksTLS = errors.New("the host does not serve TLS: leave out --ca, --tls and https://, or TLS in the client's Config")
)

// causes is searched in order, in either direction.
var causes = []struct {
	err    error
	reason pb.Reason
	code   connect.Code
}{
	{ops.ErrNotFound, pb.Reason_REASON_KEY_NOT_FOUND, connect.CodeNotFound},
	{ops.ErrGuard, pb.Reason_REASON_CONDITION_FAILED, connect.CodeFailedPrecondition},
	{ops.ErrKeyTooLarge, pb.Reason_REASON_KEY_TOO_LARGE, connect.CodeInvalidArgument},
	{ops.ErrValueTooLarge, pb.Reason_REASON_VALUE_TOO_LARGE, connect.CodeInvalidArgument},
	{ops.ErrTxnTooLarge, pb.Reason_REASON_TXN_TOO_LARGE, connect.CodeInvalidArgument},
	{shard.ErrTooLarge, pb.Reason_REASON_TXN_TOO_LARGE, connect.CodeInvalidArgument},
	{ops.ErrCrossSlot, pb.Reason_REASON_CROSS_SLOT, connect.CodeInvalidArgument},
	{ops.ErrNotInteger, pb.Reason_REASON_NOT_INTEGER, connect.CodeFailedPrecondition},
	{ops.ErrOverflow, pb.Reason_REASON_OVERFLOW, connect.CodeOutOfRange},
	{ops.ErrNotNumber, pb.Reason_REASON_NOT_NUMBER, connect.CodeFailedPrecondition},
	{ops.ErrNotFinite, pb.Reason_REASON_NOT_FINITE, connect.CodeOutOfRange},
	{ops.ErrInvalidExpiry, pb.Reason_REASON_INVALID_EXPIRY, connect.CodeInvalidArgument},
	{ops.ErrInvalid, pb.Reason_REASON_INVALID, connect.CodeInvalidArgument},
	{ops.ErrOverloaded, pb.Reason_REASON_OVERLOADED, connect.CodeResourceExhausted},
	{ops.ErrLowDisk, pb.Reason_REASON_LOW_DISK, connect.CodeResourceExhausted},
	{feed.ErrCursorLost, pb.Reason_REASON_CURSOR_LOST, connect.CodeOutOfRange},
	{feed.ErrBadCursor, pb.Reason_REASON_BAD_CURSOR, connect.CodeInvalidArgument},
	{ErrDenied, pb.Reason_REASON_DENIED, connect.CodePermissionDenied},
	{ErrNoSuchShard, pb.Reason_REASON_SHARD_NOT_FOUND, connect.CodeNotFound},
	{shard.ErrUnknownHost, pb.Reason_REASON_UNKNOWN_HOST, connect.CodeInvalidArgument},
	{shard.ErrNoVoters, pb.Reason_REASON_NO_VOTERS, connect.CodeInvalidArgument},
	{shard.ErrInvalidChange, pb.Reason_REASON_INVALID_CHANGE, connect.CodeInvalidArgument},
	{shard.ErrChangeUnderWay, pb.Reason_REASON_CHANGE_UNDER_WAY, connect.CodeFailedPrecondition},
	{shard.ErrMembershipChanged, pb.Reason_REASON_MEMBERSHIP_CHANGED, connect.CodeAborted},
	{shard.ErrWrongPhase, pb.Reason_REASON_WRONG_PHASE, connect.CodeFailedPrecondition},
	{shard.ErrNeedsUpgrade, pb.Reason_REASON_NEEDS_UPGRADE, connect.CodeFailedPrecondition},
	{shard.ErrBusy, pb.Reason_REASON_BUSY, connect.CodeResourceExhausted},
	{ErrUnavailable, pb.Reason_REASON_UNAVAILABLE, connect.CodeUnavailable},
	{shard.ErrNoLeader, pb.Reason_REASON_UNAVAILABLE, connect.CodeUnavailable},
	{shard.ErrNotFound, pb.Reason_REASON_UNAVAILABLE, connect.CodeUnavailable},
	{shard.ErrClosed, pb.Reason_REASON_UNAVAILABLE, connect.CodeUnavailable},
	{context.DeadlineExceeded, pb.Reason_REASON_UNAVAILABLE, connect.CodeUnavailable},
	{context.Canceled, pb.Reason_REASON_UNAVAILABLE, connect.CodeUnavailable},
}

// ErrorToProto describes an error of the store or the cluster.
func ErrorToProto(err error) *pb.Error {
	e := &pb.Error{Message: Text(err.Error()), OutcomeUnknown: errors.Is(err, shard.ErrOutcomeUnknown)}
	if guard, ok := errors.AsType[*ops.GuardError](err); ok {
		e.Guard, e.Version = uint32(guard.Guard), guard.Version
	}
	if expired, ok := errors.AsType[*shard.ExpiredError](err); ok {
		e.Reason, e.Index = pb.Reason_REASON_EXPIRED, expired.Index
		return e
	}
	for _, c := range causes {
		if errors.Is(err, c.err) {
			e.Reason = c.reason
			return e
		}
	}
	if e.GetOutcomeUnknown() {
		e.Reason = pb.Reason_REASON_UNAVAILABLE
	}
	return e
}

// ToConnect makes the error of a unary call. An unknown outcome never has the
// code Unavailable, which gRPC clients and proxies take as leave to send again.
func ToConnect(e *pb.Error) error {
	code := connect.CodeInternal
	for _, c := range causes {
		if c.reason == e.GetReason() {
			code = c.code
			break
		}
	}
	if e.GetOutcomeUnknown() {
		code = connect.CodeUnknown
	}
	detail, err := connectproto.NewErrorDetail(e)
	if err != nil {
		return err
	}
	return connect.NewError(code, e.GetMessage()).WithDetail(detail)
}

// FromConnect explains the error of a call to addr.
func FromConnect(addr string, err error) RemoteError {
	e := &pb.Error{Reason: pb.Reason_REASON_UNAVAILABLE, Message: addr + ": " + err.Error()}
	for _, mismatch := range []error{ErrNeedsTLS, ErrLacksTLS} {
		if errors.Is(err, mismatch) {
			return RemoteError{&pb.Error{Reason: pb.Reason_REASON_DENIED, Message: addr + ": " + mismatch.Error()}}
		}
	}
	c, ok := errors.AsType[*connect.Error](err)
	if !ok {
		return RemoteError{e}
	}
	for _, detail := range c.Details() {
		msg, _ := connectproto.UnmarshalErrorDetail(detail)
		if own, ok := msg.(*pb.Error); ok {
			return RemoteError{own}
		}
	}
	if cause := c.Unwrap(); cause != nil {
		e.Message = fmt.Sprintf("%s: %v", addr, cause)
	}
	if _, unknown := errors.AsType[x509.UnknownAuthorityError](err); unknown {
		e.Message += "; name its authority with --ca FILE, or in the client's Config"
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch code := c.Code(); {
	case untrusted, code == connect.CodeUnauthenticated, code == connect.CodePermissionDenied:
		e.Reason = pb.Reason_REASON_DENIED
	case code == connect.CodeUnimplemented:
		e.Reason = pb.Reason_REASON_UNSPECIFIED
	}
	return RemoteError{e}
}

// A RemoteError is an error as a client sees it. It unwraps to the same causes as
// the error that the host had.
type RemoteError struct{ Proto *pb.Error }

func (f RemoteError) Error() string { return f.Proto.GetMessage() }

// Temporary reports whether another attempt may succeed.
func (f RemoteError) Temporary() bool {
	return f.Proto.GetReason() == pb.Reason_REASON_UNAVAILABLE || f.Proto.GetReason() == pb.Reason_REASON_BUSY
}

func (f RemoteError) Unwrap() (errs []error) {
	e := f.Proto
	switch e.GetReason() {
	case pb.Reason_REASON_CONDITION_FAILED:
		return []error{&ops.GuardError{Guard: int(e.GetGuard()), Version: e.GetVersion()}}
	case pb.Reason_REASON_EXPIRED:
		return []error{&shard.ExpiredError{Index: e.GetIndex()}}
	}
	if e.GetOutcomeUnknown() {
		errs = append(errs, shard.ErrOutcomeUnknown)
	}
	for _, c := range causes {
		if c.reason == e.GetReason() {
			return append(errs, c.err)
		}
	}
	return errs
}

// Text makes a string fit for a message, which must be UTF-8.
func Text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
