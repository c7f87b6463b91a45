from beam_envlog.pipelines.cli import main

if __name__ == "__main__":
    main()
