package apiconv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

const (
	// SlowClient is how long a client may take to send or to receive a message.
	SlowClient = 30 * time.Second
	// DefaultTimeout bounds a call whose caller gave no deadline.
	DefaultTimeout = 10 * time.Second

	// MaxParts bounds the messages nested in a request, each of which costs some
	// fifty times more once decoded than it can on the wire.
	MaxParts = 2 * ops.MaxOps
	// decodedPartBytes is charged for each part of a message over countedBytes.
	decodedPartBytes, countedBytes = 128, 16 << 10
)

// CallContext returns the context in which a host runs a call. A long call, whose
// length depends on the data or on the caller, gets no deadline but the caller's.
func CallContext(ctx context.Context, long bool) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		// Giving up a little early lets the caller hear why.
		return context.WithDeadline(ctx, deadline.Add(-min(time.Until(deadline)/10, 250*time.Millisecond)))
	} else if long {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, DefaultTimeout)
}

// Failure makes the error of a call, or nil. An error from the call's own stream keeps
// the code that it has.
func Failure(err error) error {
	if err == nil {
		return nil
	}
	e := ErrorToProto(err)
	if coded, ok := errors.AsType[*connect.Error](err); ok && !coded.IsRemote() && e.GetReason() == pb.Reason_REASON_UNSPECIFIED {
		return coded
	}
	return ToConnect(e)
}

// NewServer returns a server for [Mount], whose calls pass through admit.
func NewServer(admit connect.ServerInterceptor) *connect.Server {
	return connect.NewServer(restoreCodecError, admit)
}

// restoreCodecError gives the caller the error with which a boundedCodec refused its request.
// Connect reports every error of a codec as an invalid argument with no details, so a host
// that is only short of memory would seem to refuse the request for good.
func restoreCodecError(next connect.ServerFunc) connect.ServerFunc {
	return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
		err := next(ctx, spec, stream)
		if outer, ok := errors.AsType[*connect.Error](err); ok && outer.Code() == connect.CodeInvalidArgument {
			if refusal, ok := errors.AsType[*connect.Error](outer.Unwrap()); ok {
				return refusal
			}
		}
		return err
	}
}

// Mount adds a server's routes to mux, with the limits of every request to the API.
// Charge is asked for the memory that a large request will take once it is decoded.
func Mount(mux connecthttp.ServeMux, server *connect.Server, charge func(ctx context.Context, n int) error) {
	// A misspelt field must not be dropped: it may be a write's condition.
	json := connectproto.NewJSONCodec()
	json.UnmarshalOptions.DiscardUnknown = false
	connecthttp.Mount(mux, server,
		connecthttp.WithReadMaxBytes(MaxRequestBytes),
		connecthttp.WithCodecs(boundedCodec{connectproto.NewBinaryCodec(), charge}, boundedCodec{json, charge}),
		// Compression would let a request take more memory than it is charged.
		connecthttp.WithCompressors())
}

// A boundedCodec counts a request's parts before it decodes them, and refuses
// unknown fields.
type boundedCodec struct {
	connect.Codec
	charge func(ctx context.Context, n int) error
}

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c boundedCodec) UnmarshalRead(ctx context.Context, src io.Reader, msg any) error {
	buf, _ := buffers.Get().(*bytes.Buffer)
	defer func() {
		if buf.Reset(); buf.Cap() <= 2<<20 {
			buffers.Put(buf)
		}
	}()
	if _, err := buf.ReadFrom(src); err != nil {
		return err
	}
	if m, ok := msg.(proto.Message); ok && buf.Len() > countedBytes {
		var parts int
		if c.Name() == connect.CodecNameJSON {
			parts = bytes.Count(buf.Bytes(), []byte("{"))
		} else {
			parts = countParts(buf.Bytes(), m.ProtoReflect().Descriptor())
		}
		if parts > MaxParts {
			return fmt.Errorf("the request has %d parts, and the limit is %d", parts, MaxParts)
		}
		if err := c.charge(ctx, parts*decodedPartBytes); err != nil {
			return Failure(err)
		}
	}
	err := c.Codec.UnmarshalRead(ctx, buf, msg)
	if m, ok := msg.(proto.Message); ok && err == nil {
		return Failure(checkRequest(m))
	}
	return err
}

// countParts counts nested messages and strings. It leaves malformed input to
// the decoder. No request type contains itself, which bounds the recursion.
func countParts(data []byte, message protoreflect.MessageDescriptor) (parts int) {
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			break
		}
		if field := message.Fields().ByNumber(number); field != nil && kind == protowire.BytesType {
			switch field.Kind() {
			case protoreflect.MessageKind:
				_, _, tagSize := protowire.ConsumeTag(data)
				nested, _ := protowire.ConsumeBytes(data[tagSize:])
				parts += 1 + countParts(nested, field.Message())
			case protoreflect.StringKind:
				parts++
			}
		}
		data = data[size:]
	}
	return parts
}
