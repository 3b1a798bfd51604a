package clusterapi

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/net/mesh"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

const (
	// callInspect carries an InspectHostsRequest to a peer, and an InspectedHost back.
	callInspect = "admin.inspect"
	// inspectTimeout bounds the wait for a host that seems live but may not be.
	inspectTimeout = 2 * time.Second
	// maxSizingTime leaves a host with very many shards the time to send the sizes that it has.
	maxSizingTime = inspectTimeout / 2
)

// Self is what a host knows of itself.
type Self struct {
	// Ready returns why the application takes no requests now, or nil.
	Ready func() error
	// Credentials returns the fingerprints of its cluster keys, and when its certificates expire.
	Credentials func() ([]string, []*pb.CertificateExpiry)
	// ShardBytes, unless nil, returns the size of one of its replicas.
	ShardBytes func(shard.ID) (bytes uint64, known bool)
}

type inspectService struct {
	cluster *cluster.Cluster
	self    Self
}

// newInspectService returns a service that already answers its peers.
func newInspectService(c *cluster.Cluster, self Self) *inspectService {
	s := &inspectService{c, self}
	c.Host().Handle(callInspect, s.describeSelf)
	return s
}

func (s *inspectService) InspectHosts(ctx context.Context, req *pb.InspectHostsRequest) (*pb.InspectHostsResponse, error) {
	request, err := proto.Marshal(req)
	if err != nil {
		return nil, apiconv.Failure(err)
	}
	asking, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	hosts := s.cluster.Hosts()
	res := &pb.InspectHostsResponse{Hosts: make([]*pb.InspectedHost, len(hosts))}
	var calls sync.WaitGroup
	for i, h := range hosts {
		if h.ID == s.cluster.Host().ID() {
			res.AnsweredBy = apiconv.Text(h.Name)
		}
		calls.Go(func() { res.Hosts[i] = s.inspect(asking, h.Member, request) })
	}
	calls.Wait()
	return res, apiconv.Failure(ctx.Err()) // a host that was given no time must not be blamed
}

func (s *inspectService) inspect(ctx context.Context, m host.Member, request []byte) *pb.InspectedHost {
	found := &pb.InspectedHost{Trouble: "is down"}
	if m.Live {
		reply, err := s.cluster.Host().Call(ctx, m.ID, callInspect, request)
		switch {
		case errors.Is(err, mesh.ErrNoHandler): // a host of the first release, which has thus answered
			found.Trouble = ""
		case err != nil || proto.Unmarshal(reply, found) != nil:
			found = &pb.InspectedHost{Trouble: "does not answer"}
		}
	}
	if found.Name = apiconv.Text(m.Name); m.Resigned && found.GetTrouble() == "" {
		found.Trouble = "is stopping"
	}
	return found
}

func (s *inspectService) describeSelf(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	var req pb.InspectHostsRequest
	if err := proto.Unmarshal(request, &req); err != nil {
		return nil, err
	}
	self := &pb.InspectedHost{Described: true}
	self.ClusterKeys, self.Certificates = s.self.Credentials()
	if err := s.self.Ready(); err != nil {
		self.Trouble = apiconv.Text("is not ready: " + err.Error())
	}
	for _, h := range s.cluster.Hosts() {
		if !h.Live && h.ID != s.cluster.Host().ID() {
			self.Unreachable = append(self.Unreachable, apiconv.Text(h.Name))
		}
	}
	if req.GetSizes() && s.self.ShardBytes != nil {
		self.ShardBytes = s.sizes(ctx)
	}
	return proto.Marshal(self)
}

// sizes returns those that can be had in time.
func (s *inspectService) sizes(ctx context.Context) map[uint64]uint64 {
	ctx, cancel := context.WithTimeout(ctx, maxSizingTime)
	defer cancel()
	replicas, err := s.cluster.Host().Replicas(ctx)
	if err != nil {
		return nil
	}
	sizes := map[uint64]uint64{}
	for i := 0; i < len(replicas) && ctx.Err() == nil; i++ {
		if bytes, known := s.self.ShardBytes(replicas[i].ID); known {
			sizes[uint64(replicas[i].ID)] = bytes
		}
	}
	return sizes
}
