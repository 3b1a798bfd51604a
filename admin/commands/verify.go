package commands

import (
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

const (
	shardsPerVerify = 256
	// hashTimeout is how long one host may take to have so many shards hashed.
	hashTimeout = 10 * time.Minute
	// restartGrace is how long a host that has just started may take to be heard.
	restartGrace = 2 * time.Second
)

type verifyReport struct {
	OK     bool            `json:"ok"`
	Shards []verdictReport `json:"shards"`
}

type verdictReport struct {
	ID       uint64           `json:"id"`
	OK       bool             `json:"ok"`
	Differ   []string         `json:"differ"`
	Replicas []checksumReport `json:"replicas"`
	Error    string           `json:"error,omitempty"`
}

type checksumReport struct {
	Host  string `json:"host"`
	Index uint64 `json:"index"`
	Hash  string `json:"hash"`
	Error string `json:"error,omitempty"`
}

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify [ID...]",
		Short: "Compare all replicas' hashes, at one index per shard",
		Long: `Compare all replicas' hashes, at one index per shard.

The exit status is 1 when a replica differs or cannot be checked. The command
waits for as long as the hashing takes, unless --timeout is given.`,
	}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		ids, err := o.shardIDs(ctx, args)
		if err != nil {
			return err
		}
		verdicts, err := o.verify(ctx, ids)
		if err != nil {
			return err
		}
		bad := slices.DeleteFunc(slices.Clone(verdicts), func(v verdictReport) bool { return v.OK })
		if *asJSON {
			err = cmdline.PrintJSON(cmd, verifyReport{OK: len(bad) == 0, Shards: verdicts})
		} else {
			for _, v := range bad {
				fmt.Fprintf(cmd.OutOrStdout(), "shard %d: %s\n", v.ID, cmdline.Printable(v.problems()))
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%d of %s verified\n", len(verdicts)-len(bad), cmdline.Count(len(verdicts), "shard"))
		}
		if err == nil && len(bad) > 0 {
			err = fmt.Errorf("%s failed verification", cmdline.Count(len(bad), "shard"))
		}
		return err
	})
}

func (o operator) verify(ctx context.Context, ids []uint64) ([]verdictReport, error) {
	began := time.Now()
	s, err := o.settledSurvey(ctx, ids, func(s shardReport) bool {
		return s.electing() || time.Since(began) < restartGrace &&
			slices.ContainsFunc(s.Replicas, func(r replicaReport) bool { return !r.Reachable })
	})
	if err != nil {
		return nil, err
	}
	verdicts := []verdictReport{}
	ids = nil
	for _, s := range s.shards {
		if s.Quorum {
			ids = append(ids, s.ID)
		} else {
			verdicts = append(verdicts, reportVerdict(&rafthostv1.Verdict{Id: s.ID, Error: &rafthostv1.Error{Message: "no quorum: " + s.notes()}}))
		}
	}
	ctx, cancel := o.longWork(ctx)
	defer cancel()
	for ids := range slices.Chunk(ids, shardsPerVerify) {
		res, err := askWithTimeout(ctx, o, hashTimeout, clusterAPI.VerifyShards, &rafthostv1.VerifyShardsRequest{Ids: ids})
		if err != nil {
			return nil, err
		}
		for _, v := range res.GetVerdicts() {
			verdicts = append(verdicts, reportVerdict(v))
		}
	}
	return verdicts, nil
}

func reportVerdict(v *rafthostv1.Verdict) verdictReport {
	r := verdictReport{ID: v.GetId(), OK: v.GetOk(), Differ: []string{}, Replicas: []checksumReport{}, Error: v.GetError().GetMessage()}
	for _, c := range v.GetChecksums() {
		r.Replicas = append(r.Replicas, checksumReport{c.GetHost(), c.GetIndex(), hex.EncodeToString(c.GetSum()), c.GetFailure()})
		if c.GetDiffers() {
			r.Differ = append(r.Differ, c.GetHost())
		}
	}
	return r
}

func (v verdictReport) problems() string {
	var problems []string
	if v.Error != "" {
		problems = append(problems, v.Error)
	}
	for _, sum := range v.Replicas {
		if sum.Error != "" {
			problems = append(problems, fmt.Sprintf("%s was not checked: %s", sum.Host, sum.Error))
		} else if slices.Contains(v.Differ, sum.Host) {
			problems = append(problems, fmt.Sprintf("%s differs at index %d (hash %.12s)", sum.Host, sum.Index, sum.Hash))
		}
	}
	return strings.Join(problems, "; ")
}
