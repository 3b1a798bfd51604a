package clusterapi

import (
	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/operator/access"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// An auditedStream logs an administrative call once its first request has arrived.
type auditedStream struct {
	connect.ServerStream
	caller    access.Caller
	procedure string
	logged    bool
}

func (s *auditedStream) Receive(msg any) error {
	if err := s.ServerStream.Receive(msg); err != nil || s.logged {
		return err
	}
	var request string
	switch m := msg.(type) {
	case *pb.RestoreRequest: // it holds data
	case proto.Message:
		if drain, ok := m.(*pb.DrainHostRequest); ok && drain.GetCheck() {
			return nil // it changes nothing, and is repeated for as long as a drain takes
		}
		text, _ := prototext.Marshal(m) // what was just decoded can be encoded
		request = string(text)
	}
	s.logged = true
	s.caller.LogAction(s.procedure, request)
	return nil
}

// finish logs the call's error, if any, and returns it.
func (s *auditedStream) finish(err error) error {
	if err != nil && s.logged {
		s.caller.LogFailure(s.procedure, err)
	}
	return err
}
