package main

import (
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/daemon"
)

// reload reads a running host's files again. Of its settings only the log level
// can change, so it names the others that wait for a restart.
func reload(cmd *cobra.Command, f *daemonFlags, s *daemon.Server, log *slog.Logger) {
	log.Info("reloading on SIGHUP")
	s.Reload()
	if _, err := cmdline.LoadIdentity(cmd); err != nil {
		// The transport reads these files at each handshake, and would say so only then.
		log.Warn("cannot reload credentials; keeping the last good ones", "error", err)
	}
	file := cmd.Flag("config").Value.String()
	if info, err := os.Stat(file); file == "" || err == nil && !info.Mode().IsRegular() {
		return // a pipe can be read only once
	}
	now, err := rereadConfig(cmd.Flags(), file)
	if err != nil {
		log.Warn("keeping the earlier settings", "file", file, "error", err)
		return
	}
	var waiting []string
	now.VisitAll(func(flag *pflag.Flag) {
		if flag.Name == "log-level" {
			_ = f.logLevel.UnmarshalText([]byte(flag.Value.String())) // it was checked when it was set
		} else if flag.Value.String() != cmd.Flag(flag.Name).Value.String() {
			waiting = append(waiting, flag.Name)
		}
	})
	if len(waiting) > 0 {
		log.Warn("changed settings take effect at the next start", "file", file, "settings", strings.Join(waiting, ","))
	}
}

// rereadConfig returns the flags that the file would set if serve started now.
// Those from the command line and the environment are left out.
func rereadConfig(running *pflag.FlagSet, file string) (*pflag.FlagSet, error) {
	all := serveCommand().Flags()
	if err := applyConfig(all, file); err != nil {
		return nil, err
	}
	fromFile := pflag.NewFlagSet("", pflag.ContinueOnError)
	all.VisitAll(func(flag *pflag.Flag) {
		if was := running.Lookup(flag.Name); !was.Changed || was.Annotations[setByConfig] != nil {
			fromFile.AddFlag(flag)
		}
	})
	return fromFile, nil
}
