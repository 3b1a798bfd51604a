package commands

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// inspect returns what each host says of itself. If it reaches a host of the first release, the
// answer has only the hosts' names and whether they are live, and no AnsweredBy.
func (o operator) inspect(ctx context.Context, req *rafthostv1.InspectHostsRequest) (*rafthostv1.InspectHostsResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	return remote.Call(ctx, o.pool, remote.FirstAttempt, func(ctx context.Context, c *connect.Client) (*rafthostv1.InspectHostsResponse, error) {
		res, err := rafthostv1connect.NewInspectServiceClient(c).InspectHosts(ctx, req)
		if connect.CodeOf(err) != connect.CodeUnimplemented {
			return res, err
		}
		list, err := rafthostv1connect.NewClusterServiceClient(c).ListHosts(ctx, &rafthostv1.ListHostsRequest{})
		res = new(rafthostv1.InspectHostsResponse)
		for _, h := range list.GetHosts() {
			inspected := &rafthostv1.InspectedHost{Name: h.GetName()}
			if !h.GetLive() {
				inspected.Trouble = "is down"
			}
			res.Hosts = append(res.Hosts, inspected)
		}
		return res, err
	})
}

// inspectFully is inspect, but looks for a newer host if it reaches one of the first release.
func (o operator) inspectFully(ctx context.Context, req *rafthostv1.InspectHostsRequest) (*rafthostv1.InspectHostsResponse, error) {
	res, err := o.inspect(ctx, req)
	if err != nil || res.GetAnsweredBy() != "" {
		return res, err
	}
	seen, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
	if err != nil {
		return nil, err
	}
	if _, addr := o.hostsWithLevels(ctx, seen); addr != "" {
		o.pool, o.timeout = o.pool.Only(addr), min(o.timeout, remote.FirstAttempt) // that host may stop meanwhile
		if newer, err := o.inspect(ctx, req); err == nil {
			return newer, nil
		}
	}
	return res, nil
}

// addSizes gives each shard the size of its largest replica. A listing is worth having
// without sizes, so any error only leaves them out.
func (o operator) addSizes(ctx context.Context, shards []shardReport) {
	o.timeout = min(o.timeout, remote.FirstAttempt)
	res, _ := o.inspectFully(ctx, &rafthostv1.InspectHostsRequest{Sizes: true})
	for _, h := range res.GetHosts() {
		for i := range shards {
			s := &shards[i]
			if bytes, known := h.GetShardBytes()[s.ID]; known && (s.Bytes == nil || bytes > *s.Bytes) {
				s.Bytes = &bytes
			}
		}
	}
}

// size is one word, so that the columns of a table can be split at spaces.
func (s shardReport) size() string {
	if s.Bytes == nil {
		return ""
	}
	return strings.ReplaceAll(cmdline.ByteSize(*s.Bytes), " ", "")
}

type credentialsReport struct {
	Name string `json:"name"`
	// Known is false for a host that did not answer, or is of the first release.
	Known       bool     `json:"known"`
	ClusterKeys []string `json:"cluster_keys"`
	// Expires is by the certificate's use.
	Expires map[string]time.Time `json:"expires"`
	Note    string               `json:"note,omitempty"`
}

func hostCredentialsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "credentials",
		Short: "Show each host's cluster keys, and when its certificates expire",
		Long: `Show each host's cluster keys, and when its certificates expire.

Keys are shown by their fingerprints. A host presents its first, and trusts them all.`,
		Args: cobra.NoArgs,
	}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		res, err := o.inspectFully(ctx, &rafthostv1.InspectHostsRequest{})
		if err != nil {
			return err
		}
		var hosts []credentialsReport
		for _, h := range res.GetHosts() {
			hosts = append(hosts, reportCredentials(h))
		}
		if *asJSON {
			return cmdline.PrintJSON(cmd, map[string][]credentialsReport{"hosts": hosts})
		}
		return printCredentials(cmd.OutOrStdout(), hosts)
	})
}

func reportCredentials(h *rafthostv1.InspectedHost) credentialsReport {
	r := credentialsReport{h.GetName(), h.GetDescribed(), append([]string{}, h.GetClusterKeys()...), map[string]time.Time{}, ""}
	if !r.Known {
		r.Note = cmp.Or(h.GetTrouble(), "runs a release that does not say")
	}
	for _, c := range h.GetCertificates() {
		expires := time.Unix(c.GetExpires(), 0).UTC()
		if r.Expires[c.GetUse()] = expires; expires.Before(time.Now()) {
			r.Note = fmt.Sprintf("the %s certificate has expired", c.GetUse())
		}
	}
	return r
}

func printCredentials(w io.Writer, hosts []credentialsReport) error {
	var rows [][]string
	for _, h := range hosts {
		expiry := func(use string) string {
			if t, ok := h.Expires[use]; ok {
				return t.Format(time.RFC3339)
			}
			return ""
		}
		rows = append(rows, []string{h.Name, names(h.ClusterKeys), expiry("api"), expiry("peer"), expiry("peer-ca"), h.Note})
	}
	return cmdline.PrintTable(w, "HOST KEYS API-CERT PEER-CERT PEER-CA NOTES", rows)
}
